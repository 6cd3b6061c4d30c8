"""The Agents SDK for JavaScript in Chromium, on its default transport, which is WebRTC."""

import asyncio
import base64
import os
import shutil
from pathlib import Path

from bridge import HAS_TOOL, INSTRUCTIONS, forecast, microphone, report
from openai import AsyncOpenAI
from playwright.async_api import async_playwright

HERE = Path(__file__).parent
SDK = HERE / "node_modules/@openai/agents-realtime/dist/bundle/openai-realtime-agents.umd.js"
BASE_URL = os.environ["OPENAI_BASE_URL"]


async def main():
    secret = await AsyncOpenAI().realtime.client_secrets.create()
    async with async_playwright() as playwright:
        flags = [*os.environ["CHROMIUM_FLAGS_FOR_TESTS"].splitlines(), "--autoplay-policy=no-user-gesture-required"]
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        page = await (await playwright.chromium.launch(executable_path=path, args=flags)).new_page()
        page.on("pageerror", lambda error: report("error", error.stack))
        await page.expose_function("report", report)
        await page.expose_function("forecast", forecast)
        # Any page of the server's own origin will do.
        await page.goto(BASE_URL.removesuffix("/v1") + "/health")
        for script in (SDK, HERE / "chromium.js"):
            await page.add_script_tag(path=script)
        settings = {"apiKey": secret.value, "url": f"{BASE_URL}/realtime/calls", "instructions": INSTRUCTIONS}
        await page.evaluate("connect", settings | {"hasTool": HAS_TOOL})
        async for pcm in microphone():
            await page.evaluate("say", base64.b64encode(pcm).decode())
        await page.evaluate("hangUp")


asyncio.run(main())
