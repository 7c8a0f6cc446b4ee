"""Agent frameworks against the starter, given only a base URL, a key and a model's name."""

import asyncio
import base64

import pytest

from tests.support.serving import KEY, png_base64, png_url

COUNT, COUNTED = "Count from 1 to 60", "Counting: " + " ".join(map(str, range(1, 61)))
COLOUR, RED = "What colour is this?", "The main colour is red."
WEATHER, REPORT = "What is the weather in Oslo?", 'The weather is "4 °C".'


@pytest.fixture(autouse=True)
def environment(starter, monkeypatch):
    settings = {"OPENAI_BASE_URL": f"{starter}/v1", "ANTHROPIC_BASE_URL": starter}
    settings |= {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY, "no_proxy": "127.0.0.1"}
    # Or they would call their makers.
    quiet = ("OPENAI_AGENTS_DISABLE_TRACING", "PYDANTIC_AI_NO_VERSION_CHECK")
    for name, value in (settings | dict.fromkeys(quiet, "1")).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def get_weather():
    def get_weather(city: str) -> str:
        """The weather in a city."""
        get_weather.cities.append(city)
        return "4 °C"

    get_weather.cities = []
    return get_weather


def test_the_openai_agents_sdk(get_weather):
    from agents import Agent, Runner, function_tool

    plain = Agent(name="plain", model="starter")
    with_tool = plain.clone(tools=[function_tool(get_weather)])
    parts = [
        {"type": "input_image", "image_url": png_url()},
        {"type": "input_text", "text": COLOUR},
    ]

    async def streamed(agent, asked):
        run = Runner.run_streamed(agent, asked)
        raw = [e.data async for e in run.stream_events() if e.type == "raw_response_event"]
        return [e.delta for e in raw if e.type == "response.output_text.delta"], run.final_output

    async def converse():
        texts, final = await streamed(plain, COUNT)
        assert ("".join(texts), final, len(texts) > 1) == (COUNTED, COUNTED, True)
        assert (await Runner.run(plain, [{"role": "user", "content": parts}])).final_output == RED
        assert (await Runner.run(with_tool, WEATHER)).final_output == REPORT
        assert (await streamed(with_tool, WEATHER))[1] == REPORT

    asyncio.run(converse())
    assert get_weather.cities == ["Oslo", "Oslo"]


@pytest.mark.parametrize("model", ["openai:starter", "openai-chat:starter", "anthropic:starter"])
def test_pydantic_ai(model, get_weather):
    from pydantic_ai import Agent, BinaryContent

    picture = BinaryContent(base64.b64decode(png_base64()), media_type="image/png")

    async def converse():
        async with Agent(model) as plain, Agent(model, tools=[get_weather]) as with_tool:
            async with plain.run_stream(COUNT) as run:
                texts = [text async for text in run.stream_text(delta=True, debounce_by=None)]
            assert ("".join(texts), len(texts) > 1) == (COUNTED, True)
            assert (await plain.run([picture, COLOUR])).output == RED
            assert (await with_tool.run(WEATHER)).output == REPORT
            async with with_tool.run_stream(WEATHER, model_settings={"thinking": True}) as run:
                assert await run.get_output() == REPORT

    asyncio.run(converse())
    assert get_weather.cities == ["Oslo", "Oslo"]
