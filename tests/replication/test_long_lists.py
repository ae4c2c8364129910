import pytest
from sites_kit import partition, run, settled
from sync_kit import behind_the_stream


@pytest.mark.parametrize("stale", ["a", "b"])
def test_a_copy_with_many_taken_jobs_that_no_write_explains_drops_them(pair, stale):
    """As when the pops that a site skipped have left its history."""
    jobs = [str(number) for number in range(5000)]
    pair["a"].client().rpush("jobs", *jobs)
    with partition(pair):
        behind_the_stream(pair[stale], "LPUSH", "jobs", *(f"taken{number}" for number in range(78)))
        for site in pair:
            run(site, "RPOP jobs")
    assert settled(pair) == {"jobs": jobs[:-1]}
