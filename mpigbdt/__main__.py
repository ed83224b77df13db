"""The entry point of the `mpigbdt` command and of `python -m mpigbdt`."""

import sys

from mpigbdt.parallel.process import abort_unstarted_job, prepare_process


def start() -> None:
    """Prepare the process and run the command line. If the imports fail, abort the MPI job."""
    prepare_process()
    try:
        from mpigbdt.cli.main import main  # This loads NumPy, so it must follow `prepare_process`.
    except Exception:  # One host may have a broken installation, for example.
        sys.excepthook(*sys.exc_info())
        abort_unstarted_job()
        sys.exit(1)
    main()


if __name__ == "__main__":
    start()
