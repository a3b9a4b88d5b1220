"""Read files as people really save them. Every file from a user comes in through here."""
