from viewing import browser, either, visit, visit_live

__all__ = ["browser", "either", "visit", "visit_live"]
