# Any Debian with Python 3.11 or later in its packages will do as the base.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS python
RUN apt-get update && apt-get install -y --no-install-recommends python3 && rm -rf /var/lib/apt/lists

FROM python AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
COPY . /src
RUN python3 -m venv --without-pip /opt/topicmill && python3 -m venv /tools \
    && /tools/bin/pip --python /opt/topicmill/bin/python install --no-cache-dir \
        --constraint /src/constraints.txt '/src[mpich]' \
    && find /opt/topicmill -type d -name tests -prune -exec rm -r {} + \
    && /opt/topicmill/bin/python -m topicmill.cli.demo /opt/topicmill/demo.jsonl

FROM python
COPY --from=build /opt/topicmill /opt/topicmill
RUN useradd --create-home --uid 1000 topicmill
ENV PATH=/opt/topicmill/bin:/usr/bin:/bin
# Apptainer passes in the host's variables unless the image sets them, and sites' modules set these.
ENV PYTHONPATH="" PYTHONHOME=""
# An unprivileged Apptainer gives each rank its own user namespace, where one rank cannot open
# another's /proc/PID/fd or read its memory (CMA). MPICH then aborts or delivers corrupt messages.
ENV UCX_POSIX_USE_PROC_LINK=n UCX_TLS=^cma MPIR_CVAR_CH4_CMA_ENABLE=0
USER 1000
WORKDIR /home/topicmill
CMD ["sh", "-c", "mpiexec -n 3 topicmill train /opt/topicmill/demo.jsonl -o demo --overwrite --topics 30 && topicmill topics demo"]
