"""One prefix of an S3 bucket. The only module that knows the S3 library."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from edgefleet_common.errors import InputError
from edgefleet_server.errors import StoreError

_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_UPLOADS = TransferConfig(max_concurrency=2)  # Each holds 8 MB.


class Bucket:
    def __init__(self, address: str, endpoint: str) -> None:
        self.address = address
        self._bucket, _, prefix = address.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        # Given no credentials, the library would go looking for a cloud's metadata service.
        if not all(map(os.environ.get, _CREDENTIALS)):
            raise InputError(f"To use {address}, set {' and '.join(_CREDENTIALS)}.")
        key, secret = (os.environ[name] for name in _CREDENTIALS)
        self._client = boto3.Session(key, secret, os.environ.get("AWS_SESSION_TOKEN")).client(
            "s3",
            endpoint_url=endpoint or None,
            config=Config(
                defaults_mode="standard",  # type: ignore[arg-type]  # "auto" would look too.
                connect_timeout=3,
                read_timeout=20,
                retries={"mode": "standard", "total_max_attempts": 3},
                # Names are hashes already, and many servers lack the newer checksums.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    @contextmanager
    def reading(self, name: str) -> Iterator[BinaryIO]:
        """Opens an object. Raises FileNotFoundError, as a folder would."""
        with self._explaining():
            try:
                body = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)["Body"]
            except self._client.exceptions.NoSuchKey:
                raise FileNotFoundError(name) from None
            try:
                yield cast(BinaryIO, body)
            finally:
                body.close()

    def size(self, name: str) -> int | None:
        return next((size for found, size, _ in self.listing(name) if found == name), None)

    def listing(self, start: str = "") -> Iterator[tuple[str, int, float]]:
        """Yields each name that begins with `start`, with its size and when it was written."""
        pages = self._client.get_paginator("list_objects_v2")
        with self._explaining():
            for page in pages.paginate(
                Bucket=self._bucket, Prefix=self._prefix + start, Delimiter="/"
            ):
                for item in page.get("Contents", ()):
                    name = item["Key"].removeprefix(self._prefix)
                    yield name, item["Size"], item["LastModified"].timestamp()

    def upload(self, path: Path, name: str) -> None:
        with self._explaining():
            self._client.upload_file(str(path), self._bucket, self._prefix + name, Config=_UPLOADS)

    def put(self, name: str, data: bytes) -> None:
        with self._explaining():
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + name, Body=data)

    def delete(self, name: str) -> None:
        with self._explaining():
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name)

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            raise StoreError(f"Cannot use the storage {self.address}: {error}") from error
