# The cpu, gpu and rocm images. docker_build.sh passes TARGET and the BASE that goes with it.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

ARG TARGET=cpu
ARG PIP_NO_CACHE_DIR=1
# AMD's image is Ubuntu, which marks its Python as externally managed.
ARG PIP_BREAK_SYSTEM_PACKAGES=1

# The dependencies come first, so that a change to tfquant does not download them again.
WORKDIR /opt/tfquant
COPY pyproject.toml docker/keep_tensorflow.py ./
RUN set -eu; \
    case "$TARGET" in \
        cpu) tensorflow=tensorflow ;; \
        gpu) tensorflow="tensorflow[and-cuda]" ;; \
        rocm) tensorflow="$(python keep_tensorflow.py)" ;; \
        *) echo "TARGET must be cpu, gpu or rocm, not '$TARGET'." >&2; exit 2 ;; \
    esac; \
    touch README.md; \
    python -m pip install "$tensorflow" ".[tutorials]"; \
    python -m pip uninstall --yes tfquant

# NVIDIA's wheels keep each library in a folder of its own, and the loader has to know them all.
RUN if [ "$TARGET" = gpu ]; then \
        packages="$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" \
        && ls -d "$packages"/nvidia/*/lib > /etc/ld.so.conf.d/nvidia-wheels.conf \
        && ldconfig; \
    fi

# docker_run.sh runs as the caller, so any user id must be able to read the files and write to the home folder.
COPY README.md ./
COPY tfquant tfquant
COPY tfquant_command tfquant_command
COPY tutorials tutorials
RUN chmod -R a+rX . \
    && python -m pip install --no-deps . \
    && rm -rf build tfquant tfquant_command tfquant.egg-info \
    && python -c 'import tfquant' \
    && useradd --create-home --shell /bin/bash tfquant \
    && install -d -m 1777 /home/tfquant /workspace

# docker_run.sh reads this label to choose the devices.
LABEL tfquant.target=${TARGET}
ENV HOME=/home/tfquant USER=tfquant
USER tfquant
WORKDIR /workspace
CMD ["bash"]
