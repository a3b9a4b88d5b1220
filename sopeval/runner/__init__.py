"""Plan a batch of trials, run them, and write each as it ends."""
