"""The entry point of Bazel's tests."""

import sys

import pytest


class OneCaseEach:
    """For a run that only has to show that Bazel gives each test what it needs."""

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        parser.addoption("--one-case-each", action="store_true", help="of each test function")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        if not config.getoption("one_case_each"):
            return
        kept: dict[str, pytest.Item] = {}
        # A case that needs a GPU would probably be skipped.
        for item in sorted(items, key=lambda x: x.get_closest_marker("gpu") is not None):
            kept.setdefault(item.nodeid.partition("[")[0], item)
        items[:] = kept.values()


if __name__ == "__main__":
    sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]], plugins=[OneCaseEach()]))
