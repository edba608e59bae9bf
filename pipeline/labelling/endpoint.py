"""A client of an OpenAI-compatible chat endpoint that waits out rate limits and keeps its key to itself."""

import asyncio
import os
import random
import time
from email.utils import mktime_tz, parsedate_tz

import httpx

from ...data.errors import UserError
from ...data.progress import say
from .settings import KEY_VARIABLE, LlmSettings

FIRST_WAIT = 1.0  # seconds before a retry that the server set no time for; doubled each time
LONGEST_WAIT = 900.0  # a server that asks for more is out of quota, and the user should hear of it
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Refused(Exception):
    """This request got no usable answer, as when it is too long for the model. Others may."""


class Endpoint:
    def __init__(self, settings: LlmSettings) -> None:
        self.settings = settings
        self.url = httpx.URL(f"{settings.url}".removesuffix("/chat/completions") + "/chat/completions")
        self.host = f"{self.url.scheme}://{self.url.netloc.decode()}"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${KEY_VARIABLE} holds a character that no key has")
        self.client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, 20)),
            limits=httpx.Limits(max_connections=settings.concurrency),
            trust_env=self.url.host not in LOOPBACK,  # what is meant for this machine goes through no proxy
        )
        self._announced = self._reached = False
        self._paused_until = 0.0  # shared, so that a rate limit holds back every request

    async def ask(self, question: str) -> str:
        """The model's whole answer. One that was cut short at a limit on tokens comes back empty."""
        if not self._announced:
            self._announced = True
            say(f"Sending prompts and replies to {self.settings.model} at {self.host}")
        message = {"role": "user", "content": question.encode(errors="replace").decode()}
        response = await self._post(
            self.settings.options | {"model": self.settings.model, "messages": [message]}
        )
        try:
            choice = response.json()["choices"][0]
            answer = str(choice["message"].get("content") or "")
            return "" if choice.get("finish_reason") == "length" else self._without_key(answer)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Refused(f"not a chat completion: {self._summary(response)}") from None

    async def _post(self, request: dict[str, object]) -> httpx.Response:
        trouble = ""
        for attempt in range(self.settings.retries + 1):
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            wait = min(FIRST_WAIT * 2**attempt, 60) * random.SystemRandom().uniform(1, 1.5)
            try:
                response = await self.client.post(self.url, json=request)
            except httpx.RequestError as error:
                trouble = self._without_key(str(error) or type(error).__name__)
                if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and not self._reached:
                    raise UserError(
                        f"Cannot reach {self.host} ({trouble}); check labelling.llm.url"
                    ) from None
            else:
                self._reached = True
                if response.is_success:
                    return response
                trouble = self._summary(response)
                self._stop_unless_passing(response.status_code, trouble)
                wait = _asked_wait(response.headers) or wait
            if wait > LONGEST_WAIT:
                raise UserError(f"{self.host} asks for a wait of {wait:.0f} s ({trouble}); run again later")
            if wait > 20 and self._paused_until < time.monotonic() and attempt < self.settings.retries:
                say(f"Waiting {wait:.0f} s for {self.host} ({trouble})")
            self._paused_until = max(self._paused_until, time.monotonic() + wait)
        raise UserError(f"{self.host} keeps failing ({trouble}); its answers so far are kept, so run again")

    def _stop_unless_passing(self, status: int, trouble: str) -> None:
        if status in (400, 413, 422):
            raise Refused(trouble)
        if status in (401, 402, 403):
            raise UserError(f"{self.host} refused the request ({trouble}); check the key in ${KEY_VARIABLE}")
        if status < 500 and status not in (408, 409, 429):
            raise UserError(f"{self.url} answered {trouble}; check labelling.llm.url and labelling.llm.model")

    def _summary(self, response: httpx.Response) -> str:
        text = " ".join(self._without_key(response.text).split())[:200]
        return f"HTTP {response.status_code} {text!r}"

    def _without_key(self, text: str) -> str:
        # Local servers are often given a stand-in such as "x", which is no secret and is in many a verdict.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _asked_wait(headers: httpx.Headers) -> float | None:
    """Seconds that `Retry-After` asks for. It holds a number or a date."""
    value = headers.get("retry-after", "")
    try:
        return max(0.0, float(value))
    except ValueError:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time()) if date else None
