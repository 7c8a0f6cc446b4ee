import base64
from urllib.parse import quote

import pytest

from gemkiln import RequestError
from gemkiln.media import data_urls


@pytest.mark.parametrize("piece", [3, 4, 5, 7, 64])
def test_every_spelling_of_base64_is_read_wherever_the_pieces_end(monkeypatch, piece):
    monkeypatch.setattr(data_urls, "PIECE_CHARACTERS", piece)
    for content in (bytes(range(start, 256)) for start in range(3)):
        plain, wrapped = base64.b64encode(content).decode(), base64.encodebytes(content).decode()
        safe = base64.urlsafe_b64encode(content).decode()
        for spelled in (plain, plain.rstrip("="), wrapped, quote(wrapped, ""), safe):
            assert data_urls.file_data(spelled, "It") == content
            assert data_urls.data_url(f"data:image/png;base64,{spelled}", "It") == content
    for broken in ("AAAAA", "AA==AAAA", "AAAA%%%%%%%%", "AA!A"):
        with pytest.raises(RequestError, match="broken base64"):
            data_urls.file_data(broken, "It")
