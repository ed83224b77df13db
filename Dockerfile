# docker build -t mpigbdt .
# docker run --rm --shm-size=1g -u "$(id -u)" -v "$PWD:/work" mpigbdt mpirun -n 4 mpigbdt train config.yaml
ARG BASE=python:3.14-slim
FROM ${BASE}

ENV PATH=/opt/mpigbdt/bin:$PATH
COPY pyproject.toml README.md LICENSE /usr/src/mpigbdt/
COPY mpigbdt /usr/src/mpigbdt/mpigbdt

# The kernels are compiled for the processor that builds the image, and cached inside the package.
# On another processor type the first job recompiles them, into the home or the temporary directory.
RUN python3 -m venv /opt/mpigbdt \
 && pip install --no-cache-dir "/usr/src/mpigbdt[mpich,plots,onnx]" \
 && mpirun -n 2 mpigbdt doctor --compile \
 && useradd --create-home --uid 1000 mpigbdt \
 && install -d -o mpigbdt /work

USER 1000
WORKDIR /work
CMD ["mpigbdt", "--help"]
