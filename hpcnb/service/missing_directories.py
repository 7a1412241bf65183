"""Finished runs whose directories have been deleted. The ledger does not record that."""

import os
import time
import weakref

import numpy as np

from hpcnb.experiment.file_versions import is_settled
from hpcnb.ledger.store import Ledger
from hpcnb.service.run_table import CachedTable, get_cached_table
from hpcnb.system.client_cache import refresh_directory

# Each run that starts changes dest_dir, so while jobs are live, listing it takes at most this
# fraction of the time. Only in a large experiment does that delay anything.
_MAX_LISTING_TIME_FRACTION = 0.05


class _Listing:
    def __init__(self, ledger: Ledger) -> None:
        start_time, metadata = time.monotonic(), os.stat(ledger.dest_dir)
        self.change_time = metadata.st_ctime_ns if is_settled(metadata) else None
        runs, names = ledger.state.runs, set(os.listdir(ledger.dest_dir))
        self.has_directory = np.fromiter(map(names.__contains__, runs), bool, len(runs))
        self.expiry_time = start_time + (time.monotonic() - start_time) / _MAX_LISTING_TIME_FRACTION


_listings: weakref.WeakKeyDictionary[CachedTable, _Listing] = weakref.WeakKeyDictionary()


def find_missing_directories(ledger: Ledger, may_be_delayed: bool = False) -> set[int]:
    """Return the runs' indexes. The caller holds the ledger's thread lock."""
    table = get_cached_table(ledger)
    if not table.is_done.any() or not os.path.isdir(ledger.dest_dir):
        return set()
    refresh_directory(ledger.dest_dir)
    listing = _listings.get(table)
    is_recent = listing and may_be_delayed and time.monotonic() < listing.expiry_time
    if listing is None or not (is_recent and ledger.state.get_live_jobs()):
        if listing is None or listing.change_time != os.stat(ledger.dest_dir).st_ctime_ns:
            listing = _listings[table] = _Listing(ledger)
    indexes = np.flatnonzero(table.is_done & ~listing.has_directory).tolist()
    runs = ledger.state.runs
    # The listing may predate a run's end.
    missing = {index for index in indexes if not os.path.isdir(f"{ledger.dest_dir}/{runs[index]}")}
    listing.has_directory[[index for index in indexes if index not in missing]] = True
    return missing
