"""AWS credentials that outlive a fork, an expired token and an outage of the service that issues them."""

import re
import threading
import time

import botocore.exceptions as faults
import botocore.session
from botocore.credentials import Credentials, ReadOnlyCredentials, RefreshableCredentials

from clipmill.errors import InputError, first_line
from clipmill.storage.service import TransientError, UnreachableError

_SECONDS_BETWEEN_SEARCHES = 1.0
_SECONDS_BETWEEN_EARLY_SEARCHES = 30.0  # while the keys at hand still work
# botocore passes on the answer of an endpoint or a credential_process only as text.
_OVERLOADED = re.compile(r"\b(408|429|50[0234])\b|throttl|too ?many ?requests|rate exceeded|IDPCommunication", re.I)


class NoCredentialsError(Exception):
    """Nothing in the chain has any."""


class LastingCredentials(Credentials):
    """Searches AWS's usual chain at the first request, and again when S3 refuses what it gave.

    A forked process signs with its parent's keys until they are due for a refresh. It then searches for itself, since
    the parent's refresher has sockets and a lock that cannot be shared.
    """

    def __init__(self, parent: "LastingCredentials | None" = None) -> None:
        super().__init__("", "", method="clipmill")
        self._source: Credentials | None = parent._source if parent else None
        self._keys: ReadOnlyCredentials | None = parent._keys if parent else None
        self._were_found: bool = parent._were_found if parent else False
        self._is_inherited = parent is not None
        self._searched_at = -float("inf")
        self._failure: Exception | None = None
        self._lock = threading.Lock()

    @property
    def can_refresh(self) -> bool:
        return isinstance(self._source, RefreshableCredentials)

    def get_frozen_credentials(self) -> ReadOnlyCredentials:
        with self._lock:
            if self._is_time_to_search():
                self._search()
            if self._keys is None:
                assert self._failure, "a search gives keys or a failure"
                raise type(self._failure)(*self._failure.args)
            source = self._source
            if source is None or self._is_inherited:
                return self._keys
        try:
            self._keys = keys = source.get_frozen_credentials()
        except Exception as error:
            raise self._explain(error) from None
        return keys

    def forget(self) -> None:
        """S3 has refused the keys. Another program may have written new ones to the credentials file."""
        with self._lock:
            if time.monotonic() - self._searched_at >= _SECONDS_BETWEEN_SEARCHES:
                self._keys = None

    def _is_time_to_search(self) -> bool:
        waited = time.monotonic() - self._searched_at
        if self._keys is None:
            return waited >= _SECONDS_BETWEEN_SEARCHES
        is_due = isinstance(self._source, RefreshableCredentials) and self._source.refresh_needed()
        return self._is_inherited and is_due and waited >= _SECONDS_BETWEEN_EARLY_SEARCHES

    def _search(self) -> None:
        try:
            if (source := botocore.session.get_session().get_credentials()) is None:
                raise faults.NoCredentialsError
            self._keys = source.get_frozen_credentials()
            self._source, self._is_inherited, self._were_found = source, False, True
        except Exception as error:  # each provider has errors of its own
            self._failure = self._explain(error)
        self._searched_at = time.monotonic()

    def _explain(self, error: Exception) -> Exception:
        reason = f"cannot get AWS credentials: {first_line(error)}"
        status = error.response["ResponseMetadata"]["HTTPStatusCode"] if isinstance(error, faults.ClientError) else ""
        if self._were_found or _OVERLOADED.search(f"{status} {error}"):
            return TransientError(reason)
        if isinstance(error, faults.ConnectionError | faults.HTTPClientError) or "attempting to retrieve" in str(error):
            return UnreachableError(reason)
        if isinstance(error, faults.NoCredentialsError | faults.PartialCredentialsError):
            return NoCredentialsError()
        return InputError(f"The AWS settings are wrong: {first_line(error)}")
