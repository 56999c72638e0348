from tests.support.node import client_size


def test_the_client_adds_less_than_4_kib_to_a_gzipped_bundle():
    assert client_size(minify=True) < 4096
