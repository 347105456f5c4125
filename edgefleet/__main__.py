"""The `edgefleet` command, which a device's base install has too, without the packages it needs."""

import sys


def main() -> None:
    try:
        import edgefleet_ota.trust.client  # noqa: F401  First, as it loads TUF in the quickest way.
        from edgefleet.cli.main import run

        run()
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: this command needs the package {error.name}, which is not installed. "
            "Install Edgefleet with its extras: pip install '.[all]'"
        )


if __name__ == "__main__":
    main()
