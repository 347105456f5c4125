"""Users, API tokens and the audit log. These need the admin role."""

from typing import BinaryIO

from edgefleet.client.http import Api, Document, given


class Admin(Api):
    def users(self) -> list[Document]:
        return self._list("users")

    def add_user(
        self, name: str, role: str, password: str, *, samples: bool | None = None
    ) -> Document:
        return dict(
            self._call(
                "POST",
                "users",
                json=given(name=name, role=role, password=password, samples=samples),
            )
        )

    def change_user(
        self,
        name: str,
        *,
        role: str | None = None,
        password: str | None = None,
        samples: bool | None = None,
    ) -> Document:
        return dict(
            self._call(
                "PATCH", "users", name, json=given(role=role, password=password, samples=samples)
            )
        )

    def remove_user(self, name: str) -> None:
        self._call("DELETE", "users", name)

    def api_tokens(self) -> list[Document]:
        return self._list("api-tokens")

    def create_api_token(
        self,
        name: str,
        role: str,
        *,
        expires_in_seconds: float | None = None,
        samples: bool | None = None,
    ) -> Document:
        body = given(name=name, role=role, expires_in_seconds=expires_in_seconds, samples=samples)
        return dict(self._call("POST", "api-tokens", json=body))

    def revoke_api_token(self, name: str) -> None:
        self._call("DELETE", "api-tokens", name)

    def audit(
        self,
        *,
        who: str | None = None,
        action: str | None = None,
        search: str | None = None,
        since: float | None = None,
        until: float | None = None,
        limit: int | None = None,
    ) -> list[Document]:
        """List the audit log, newest first.

        `search` takes a release or a device, and times are seconds since 1970.
        """
        wanted = given(who=who, action=action, search=search, since=since, until=until)
        return self._list("audit", most=limit, **wanted)

    def export_audit(self, out: BinaryIO, **wanted: str | float | None) -> None:
        """Writes every entry that matches as CSV. It takes the filters of `audit`."""
        with self._stream("GET", "audit.csv", params=given(**wanted)) as response:
            out.writelines(response.iter_bytes())
