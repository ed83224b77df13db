"""Several hosts on one machine: network namespaces on a private bridge without any outside route."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.launch import MPIRUN

_BRIDGE_HOST_NUMBER = 254
# This mock of ssh drops the options, and runs the command in that host's namespace and under its host name.
_REMOTE_SHELL_TEMPLATE = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host={prefix}-${{1##*.}}
shift
exec nsenter --net=/run/netns/$host unshare --uts sh -c "hostname $host; $*"
"""


class VirtualCluster:
    """The hosts of `create_virtual_cluster`. `mpirun` is the command that launches ranks on them."""

    def __init__(self, namespace_prefix, host_numbers, remote_shell_path):
        self._namespace_prefix = namespace_prefix
        self._host_numbers = host_numbers
        addresses = ",".join(_format_address(number) for number in host_numbers)
        self.mpirun = (
            f"nsenter --net=/run/netns/{namespace_prefix} {MPIRUN} -launcher ssh "
            f"-launcher-exec {remote_shell_path} -iface br0 -hosts {addresses} "
            # By default, UCX detects that the hosts share memory and bypasses the links.
            "-genv UCX_TLS tcp,self -genv UCX_NET_DEVICES eth0 -genv FI_PROVIDER tcp"
        )

    def read_received_bytes(self):
        """Return the number of bytes that each host's link has received."""
        link_reports = (
            _run_ip(f"-n {self._namespace_prefix}-{number} -json -stats link show eth0")
            for number in self._host_numbers
        )
        return [json.loads(report)[0]["stats64"]["rx"]["bytes"] for report in link_reports]


@contextmanager
def create_virtual_cluster(host_count, directory):
    """Yield a cluster of `host_count` hosts. Raise OSError or CalledProcessError without namespaces."""
    prefix = f"mpigbdt{os.getpid()}"
    host_numbers = range(1, host_count + 1)
    with ExitStack() as stack:

        def create_namespace(namespace, link_definition, address):
            _run_ip(f"netns add {namespace}")
            stack.callback(_run_ip, f"netns delete {namespace}")
            _run_ip(f"-n {namespace} link add {link_definition}")
            link_device = link_definition.split()[0]
            _run_ip(f"-n {namespace} address add {address}/24 dev {link_device}")
            for device in ("lo", link_device):
                _run_ip(f"-n {namespace} link set {device} up")

        create_namespace(prefix, "br0 type bridge", _format_address(_BRIDGE_HOST_NUMBER))
        for number in host_numbers:
            link_definition = f"eth0 type veth peer name port{number} netns {prefix}"
            create_namespace(f"{prefix}-{number}", link_definition, _format_address(number))
            _run_ip(f"-n {prefix} link set port{number} master br0 up")
        remote_shell_path = directory / "remote-shell"
        remote_shell_path.write_text(_REMOTE_SHELL_TEMPLATE.format(prefix=prefix))
        remote_shell_path.chmod(0o755)
        yield VirtualCluster(prefix, host_numbers, remote_shell_path)


def _format_address(host_number):
    """Return the IP address of the host `host_number` on the private bridge."""
    return f"10.77.0.{host_number}"


def _run_ip(arguments):
    """Run the `ip` command with the space-separated `arguments`, and return its output."""
    return subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, text=True).stdout
