"""Reading thousands of small objects, such as stats files. boto3's client spends most of each request on itself."""

from urllib.parse import quote

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.client import BaseClient
from botocore.exceptions import BotoCoreError
from botocore.httpsession import URLLib3Session
from botocore.session import Session
from botocore.utils import get_environ_proxies

from clipmill.storage.service import REQUESTS_IN_FLIGHT


class SmallObjects:
    """Signs and sends with botocore's own parts. Anything but plain success is left to the client."""

    def __init__(self, session: Session, client: BaseClient, bucket: str, *, anonymous: bool) -> None:
        address = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "key"})
        self._prefix = address.partition("?")[0].removesuffix("key")
        self._credentials = None if anonymous else session.get_credentials()
        self._region = client.meta.region_name
        self._connections = URLLib3Session(
            verify=session.get_config_variable("ca_bundle") or True,
            proxies=get_environ_proxies(self._prefix),
            timeout=10,
            max_pool_connections=REQUESTS_IN_FLIGHT,
        )
        self._works = True

    def read(self, key: str) -> bytes | None:
        if not self._works:
            return None
        request = AWSRequest("GET", self._prefix + quote(key, safe="/~"))
        try:
            if self._credentials:
                S3SigV4Auth(self._credentials.get_frozen_credentials(), "s3", self._region).add_auth(request)
            answer = self._connections.send(request.prepare())
            if answer.status_code == 200:
                return answer.content
            self._works = answer.status_code == 404 or answer.status_code >= 500  # else: another region, say
        except BotoCoreError:
            self._works = False
        return None
