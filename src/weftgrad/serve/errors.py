"""Errors in the form that OpenAI's API gives them."""

from __future__ import annotations

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from weftgrad.errors import MissingExtraError
from weftgrad.llm.options import ContextError, GenerationError, NumericError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: Exception) -> ApiError:
        """What is not the client's doing goes to the log, and its details stay there."""
        match error:
            case ApiError():
                return error
            case HTTPException():
                return cls(error.status_code, error.detail)
            case ContextError():
                return cls(400, str(error), "context_length_exceeded")
            case NumericError() | MissingExtraError():
                return cls(500, str(error))
            case GenerationError():
                return cls(400, str(error))
        logging.getLogger("weftgrad.serve").error("A request failed", exc_info=error)
        return cls(500, f"the server failed with {type(error).__name__}: its log has the details")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
