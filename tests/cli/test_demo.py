from tests.models import REAL


def test_the_demo_shows_each_kind_of_reuse(kvboost):
    code, out, _ = kvboost("demo", "--model", REAL)
    _, cold, same, header, shuffled = out.split("\n\n")
    assert code == 0
    assert "█ 0 exact" in cold
    for scene in (cold, same):
        assert "(exact; the same answer" in scene
    for scene in (header, shuffled):
        assert "(approximate" in scene
        assert "▓" * 40 in scene
    assert out.count("with no cache: ") >= 4
