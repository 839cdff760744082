"""Sessions on disk: LMDB while they are live, snapshots once frozen, and kept files."""
