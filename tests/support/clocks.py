"""Time that really passes. A change of `site.skew` alone is a jump of the server's clock."""


def pass_time(site, seconds):
    """As if the server had run for so long."""
    keeper = site.server.fleet.timekeeper
    with keeper._lock:
        keeper._origin -= seconds
        site.skew += seconds
