"""What botocore's errors mean: a passing fault, a missing object, or wrong settings."""

from collections.abc import Iterator
from contextlib import contextmanager

import botocore.exceptions as faults
import urllib3
from botocore.parsers import ResponseParserError

from clipmill.errors import ClipmillError, InputError, first_line
from clipmill.storage.s3_credentials import LastingCredentials, NoCredentialsError
from clipmill.storage.service import TRANSIENT_STATUSES, TransientError, UnreachableError, forbidden, missing

_TRANSIENT_CODES = (
    *("SlowDown", "RequestTimeout", "InternalError", "Throttling", "ConditionalRequestConflict"),
    *("IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"),  # damaged on the way
)
_EXPIRY_CODES = ("ExpiredToken", "TokenRefreshRequired")
_CREDENTIAL_CODES = (*_EXPIRY_CODES, "InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId")
_CUT_CONNECTIONS = (
    *(faults.HTTPClientError, faults.IncompleteReadError),
    *(urllib3.exceptions.HTTPError, ResponseParserError, ConnectionError),
)
_WHERE_CREDENTIALS_ARE = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class PastTheEndError(Exception):
    pass


class RefusedError(ClipmillError):
    """S3 understood the request and will not carry it out."""


@contextmanager
def explained(url: str, credentials: LastingCredentials, *, has_answered: bool) -> Iterator[None]:
    try:
        yield
    except faults.ClientError as error:
        code = error.response["Error"].get("Code", "")
        # Vendors have different codes for expired keys, and an answer to HEAD has only a status.
        have_worked = has_answered and code in (*_CREDENTIAL_CODES, "400")
        if have_worked or (code in _EXPIRY_CODES and credentials.can_refresh):
            credentials.forget()
            raise TransientError(f"S3 no longer accepts the credentials: {code}") from None
        raise _refusal(url, error) from None
    except NoCredentialsError:
        cure = f"{_WHERE_CREDENTIALS_ARE}; for a public bucket, set AWS_NO_SIGN_REQUEST=yes"
        raise InputError(f"There are no AWS credentials for {url}. {cure}.") from None
    except faults.ConnectionError as error:
        raise UnreachableError(first_line(error)) from None
    except _CUT_CONNECTIONS as error:
        raise TransientError(first_line(error)) from None
    except faults.ParamValidationError:
        raise InputError(f"{url} is not a valid S3 address. Write s3://BUCKET/PATH.") from None
    except faults.BotoCoreError as error:
        raise ClipmillError(f"Cannot use {url}: {first_line(error)}") from None


def _refusal(url: str, error: faults.ClientError) -> Exception:
    code, status = error.response["Error"].get("Code", ""), error.response["ResponseMetadata"].get("HTTPStatusCode")
    if status in TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
        return TransientError(f"HTTP {status} {code}")
    if code == "NoSuchBucket":
        return InputError(f"The bucket of {url} does not exist. Check its name, and AWS_ENDPOINT_URL.")
    if code in _CREDENTIAL_CODES:
        return InputError(f"S3 refused the credentials for {url} ({code}). {_WHERE_CREDENTIALS_ARE}.")
    by_status = {403: forbidden(url), 404: missing(url), 416: PastTheEndError()}
    return by_status.get(status) or RefusedError(f"S3 refused {url}: {code}: {error.response['Error'].get('Message')}")
