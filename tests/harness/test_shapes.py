import pytest

from sparse_compile.harness import shapes
from sparse_compile.harness.errors import UsageError


@pytest.fixture
def read(tmp_path):
    def through_file(content):
        (path := tmp_path / "shapes.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return shapes.read(path)

    return through_file


@pytest.mark.parametrize(
    "content",
    [
        "m,k,n\n16,4096,1024\n7,3,5\n",
        "\ufeffN;M;K\r\n1024;16;4096\r\n;;\r\n5;7;3",
        "layer\t K \tM\tn\t\rup, gate\t4096\t16\t1024\t\rdown\t3\t7\t5\r",
        'Our layers\n\nsep=,\nm, k, n, note\n16, "4,096", 1024.0, "two\nlines"\n7,3,5\n16,4096,1024\n',
        "m;k;n\n16,00;4.096;1\u00a0024\nM;K;N\n7;3;5\n",
        "m,k,n,café\n16,4096,1024,é\n7,3,5,\n".encode("cp1252"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == [(16, 4096, 1024), (7, 3, 5)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,k,n\n1,2,3\n\n4,x,6", "row 4: k = 'x' is not a whole number"),
        ("m,k,n\n1,2", "row 2: n = '' is not a whole number"),
        ("m,k,n\n0,2,3", "row 2: m = '0' is not"),
        ("m,k,n\n-1,2,3", "row 2: m = '-1' is not"),
        ("m,k,n\n1.5,2,3", "row 2: m = '1.5' is not"),
        ("m;k;n\n8.000;2;3", "row 2: m = '8.000' could be a decimal or thousands"),
        ("m,k,n\n16,4,096,1024", "row 2: it has more cells than the header"),
        ("m,k,n,K\n1,2,3,4", "two columns called k"),
        ("m,k,n\n", "no shapes below its header"),
        ("16,4096,1024", "no header row with the columns m, k and n"),
        ("m,k,n\n1,2,3".encode("utf-16"), "it must be CSV, in UTF-8"),
        ("m,k,n\n" + "".join(f"{m},1,1\n" for m in range(1, 10_002)), "over the limit of 10000 shapes"),
        (b"\n" * (shapes.MOST_BYTES + 1), "over the limit of 10 MiB"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)
