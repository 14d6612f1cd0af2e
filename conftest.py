"""A folder for the doctests, and the servers. The other fixtures are in tests/conftest.py."""

import os
import uuid

import pytest


@pytest.fixture(autouse=True)
def doctest_folder(request):
    """Run each doctest in an empty folder, where it may write."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture
def bucket():
    """The address of a new bucket on the loopback server that .ci/servers starts."""
    if not (endpoint := os.environ.get("RECSYS_TEST_S3")):
        pytest.skip("no S3 server; see .ci/servers")
    from pyarrow.fs import S3FileSystem

    # In the environment, where a cluster's workers find them too. Without these, requests would go to AWS.
    assert os.environ.get("AWS_ENDPOINT_URL_S3", os.environ.get("AWS_ENDPOINT_URL")) == endpoint
    assert os.environ.get("AWS_EC2_METADATA_DISABLED") == "true"
    name = f"test-{uuid.uuid4().hex}"
    store = S3FileSystem(
        endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True, allow_bucket_deletion=True
    )
    store.create_dir(name)
    yield f"s3://{name}"
    store.delete_dir(name)


@pytest.fixture
def empty_database():
    """The address of a new PostgreSQL database on the loopback server that .ci/servers starts."""
    if not (address := os.environ.get("RECSYS_TEST_POSTGRESQL")):
        pytest.skip("no PostgreSQL server; see .ci/servers")
    from adbc_driver_postgresql import dbapi

    name = f"test_{uuid.uuid4().hex}"
    with dbapi.connect(address, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.executescript(f"CREATE DATABASE {name}")
        yield f"{address.rpartition('/')[0]}/{name}"
        cursor.executescript(f"DROP DATABASE {name} WITH (FORCE)")
