"""The request bodies of OpenAI's protocol. Unknown fields are ignored."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from ktserve.chat.generation import Options
from ktserve.errors import RequestError


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    n: Literal[1] | None = None

    def options(self) -> Options:
        limit = self.max_completion_tokens
        return Options(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            max_tokens=self.max_tokens if limit is None else limit,
            stop=self.stop or (),
            ignore_eos=bool(self.ignore_eos),
        )


class CompletionBody(GenerationBody):
    prompt: str | list[StrictInt]


class Part(BaseModel):
    type: str
    text: str = ""


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None

    def for_template(self) -> dict[str, Any]:
        content = self.content or ""
        if isinstance(content, list):
            if other := next((part.type for part in content if part.type != "text"), None):
                raise RequestError(f"only text can be served, not {other[:40]!r}", "messages")
            content = "\n".join(part.text for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1)
