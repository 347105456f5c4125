"""OpenAI's API, as far as its clients need it. `model` in a request is a release's name.

Each route has a module here, and is listed in `routes`. A request names its model in its body, so
a route reads that with `Admission.read`, and then asks with `Admission.ask_with`.
"""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from edgefleet_agent.api.admission import Admission
from edgefleet_agent.api.open_ai.chat import ChatCompletion
from edgefleet_agent.api.open_ai.embeddings import Embeddings
from edgefleet_agent.api.open_ai.models import Models
from edgefleet_agent.api.open_ai.transcriptions import Transcriptions
from edgefleet_agent.api.routes import DeviceView


def routes(device: DeviceView, admission: Admission) -> list[Route]:
    models = Models(device)

    async def chat(request: Request) -> Response:
        return ChatCompletion(models, admission, request)

    return [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route(
            "/v1/audio/transcriptions", Transcriptions(models, admission).create, methods=["POST"]
        ),
        Route("/v1/models", models.list),
        Route("/v1/models/{name}", models.retrieve),
        Route("/v1/embeddings", Embeddings(models, admission).create, methods=["POST"]),
    ]
