# From the repository's root: make image APP=tensorflow_vnet. See docs/install.md.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM $BASE
USER root

# cpu, cuda, horovod, or horovod-cuda (with a CUDA 12 devel image as BASE)
ARG VARIANT=cpu
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
COPY common/setup.sh common/python.sh common/uv.sh common/pip.sh common/image.sh /reprise/common/
COPY tensorflow_vnet/requirements*.txt tensorflow_vnet/constraints*.txt \
    tensorflow_vnet/check_horovod.sh /reprise/tensorflow_vnet/
RUN files='' && case $VARIANT in \
    cpu) ;; \
    cuda) files=requirements-gpu.txt ;; \
    horovod) files=requirements-horovod.txt ;; \
    horovod-cuda) files=requirements-horovod.txt && export HOROVOD_GPU_OPERATIONS=NCCL ;; \
    *) echo "error: tensorflow_vnet has no VARIANT $VARIANT" >&2 && exit 2 ;; \
    esac && bash /reprise/common/image.sh /reprise/tensorflow_vnet $files

COPY common /reprise/common
COPY tensorflow_vnet /reprise/tensorflow_vnet
RUN chmod -R a+rX /reprise

# Any user id works: nothing needs an entry in /etc/passwd, or a home of its own.
ENV PYTHON=/opt/venv/bin/python USER=reprise HOME=/tmp \
    REPRISE_CACHE=/work/.cache/reprise HF_HOME=/work/.cache/huggingface
# Also for a program that imports these libraries without Reprise.
ENV ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1 OPENVINO_TELEMETRY_OPTOUT=1
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["bash", "/reprise/tensorflow_vnet/run.sh"]
CMD []
