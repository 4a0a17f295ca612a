"""The error for a request that gets no decision."""

from rlserve_runtime.errors import Error


class Refusal(Error):
    """An error sent to the client, with an HTTP status and the faulty field, if there is one."""

    def __init__(self, field: str | None, message: str, status: int = 400) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field, self.status = field, status
