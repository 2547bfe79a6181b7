"""A real MinIO, which also stands in for R2."""

import subprocess
from xml.etree import ElementTree

from support.bucket import Bucket


class Store(Bucket):
    def sources(self, url):
        keys = {"bucket": self.name, "access_key_id": self.key, "secret_access_key": self.secret}
        s3 = {"kind": "s3", "endpoint_url": url, **keys}
        return {
            "keys": s3,
            "session": {**s3, **self.session(), "requester_pays": True},
            "r2": {"kind": "r2", "custom_domain": url, **keys},
        }

    def session(self):
        command = ["curl", "-fsS", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:sts"]
        command += ["-u", f"{self.key}:{self.secret}", "-d", "Action=AssumeRole&Version=2011-06-15"]
        reply = ElementTree.fromstring(subprocess.check_output([*command, f"{self.url}/"]))
        return {
            "access_key_id": reply.findtext(".//{*}AccessKeyId"),
            "secret_access_key": reply.findtext(".//{*}SecretAccessKey"),
            "session_token": reply.findtext(".//{*}SessionToken"),
        }
