"""A request that gets no decision."""

from rlserve_runtime.errors import Error


class Refusal(Error):
    """Its message goes to the client, with an HTTP status and the field at fault, if there is one."""

    def __init__(self, field: str | None, message: str, status: int = 400) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field, self.status = field, status
