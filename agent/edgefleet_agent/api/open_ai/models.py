"""`/v1/models`: the device's models by name, and as the list that OpenAI's clients read."""

from starlette.requests import Request
from starlette.responses import Response

from edgefleet_agent.api.routes import DeviceView, json_reply
from edgefleet_common.errors import InputError

LISTED_TASKS = ("generation", "transcription")  # Any kind of client may look for these.


class Models:
    def __init__(self, device: DeviceView) -> None:
        self._device, self._dispatchers = device, device.dispatchers

    def list(self, request: Request) -> Response:
        """Adds `object` and `data` only where they are of use, as they are no models' names."""
        statuses = self._device.statuses()
        names = [name for name, it in self._dispatchers.records.items() if it.current]
        is_wanted = "openai" in request.headers.get("user-agent", "").lower()
        if not (is_wanted or any(self._task(it) in LISTED_TASKS for it in names)):
            return json_reply(statuses)
        return json_reply({**statuses, "object": "list", "data": [*map(self._describe, names)]})

    def retrieve(self, request: Request) -> Response:
        return json_reply(self._describe(request.path_params["name"]))

    def require(self, name: str, task: str, input_kind: str) -> None:
        """Refuses a model of another kind. While none is loaded, its worker will judge."""
        if active := self._dispatchers.serving(name).active:
            has = active.worker.loaded.contract
            if (has.task, has.input_kind) != (task, input_kind):
                raise InputError(
                    f"{name} is a model for {has.task} of {has.input_kind}, and this route is for "
                    f"{task}. See /v1/models."
                )

    def _task(self, name: str) -> str | None:
        active = self._dispatchers.get(name).active
        return active.worker.loaded.contract.task if active else None

    def _describe(self, name: str) -> dict[str, object]:
        active = self._dispatchers.serving(name).active
        return {
            "id": name,
            "object": "model",
            "created": 0,  # A device's clock is not to be trusted.
            "owned_by": "edgefleet",
            "version": active and active.installed.version,
            "task": self._task(name),
        }
