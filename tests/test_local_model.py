import asyncio

import pytest

from sopeval.domain.loader import load_domains
from sopeval.models.base import DEFAULT_MODEL, ModelSettings
from sopeval.models.local import LocalModel
from tests.support.runs import assert_refused

pytestmark = pytest.mark.slow


def test_the_default_model_calls_a_tool_and_a_reused_cache_changes_nothing():
    tools = [load_domains(["order_fulfillment"])[0].tools["check_inventory"].spec]

    async def ask(*products):
        model = LocalModel(ModelSettings(name=DEFAULT_MODEL, max_tokens=60))
        await model.start()
        questions = [f"Check the inventory for 2 units of product {product}." for product in products]
        return [
            await model.complete([{"role": "user", "content": question}], tools) for question in questions
        ]

    first, second = asyncio.run(ask("PROD001", "PROD007"))
    assert (first.calls[0].name, first.truncated) == ("check_inventory", False)
    assert first.calls[0].arguments == {"product_id": "PROD001", "quantity_requested": 2}
    assert second.calls[0].arguments == {"product_id": "PROD007", "quantity_requested": 2}
    assert first.usage.cached_tokens == 0 < second.usage.cached_tokens < second.usage.input_tokens


def test_a_folder_without_a_model_is_refused(cli, tmp_path):
    assert_refused(cli(f"run --model local/{tmp_path}"), "Cannot load")
