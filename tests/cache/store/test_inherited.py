import psutil

from kvboost.cache.store.disk import DiskTier
from kvboost.cache.store.disk_index import INDEX_NAME
from kvboost.cache.store.inherited import InheritingTier


def test_closing_closes_the_index_of_both_tiers_and_a_later_call_opens_them_again(tmp_path):
    def open_indexes():
        path = str(tmp_path.resolve() / "kvboost-v1" / "index" / INDEX_NAME)
        return sum(file.path == path for file in psutil.Process().open_files())

    (tmp_path / "kvboost-v1").mkdir()
    own, old = bytes(16), b"\1" * 16
    tier = InheritingTier(DiskTier(tmp_path, own, None), DiskTier(tmp_path, old, None), old)
    for _ in range(2):
        assert (list(tier.changes()), open_indexes()) == ([], 2)
        tier.close()
        assert open_indexes() == 0
