# From the repository's root: make image APP=pytorch_fixres_npu. See docs/install.md.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM $BASE
USER root

# cpu, cuda, cu126, or ascend (with a CANN image as BASE)
ARG VARIANT=cpu
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
COPY common/setup.sh common/python.sh common/uv.sh common/pip.sh common/image.sh /reprise/common/
COPY pytorch_fixres_npu/requirements*.txt pytorch_fixres_npu/constraints*.txt /reprise/pytorch_fixres_npu/
RUN files='' && case $VARIANT in \
    cpu) ;; \
    cuda) export REPRISE_COMPILER=1 ;; \
    cu126) files=requirements-cu126.txt && export REPRISE_COMPILER=1 ;; \
    ascend) files=requirements-npu.txt ;; \
    *) echo "error: pytorch_fixres_npu has no VARIANT $VARIANT" >&2 && exit 2 ;; \
    esac && bash /reprise/common/image.sh /reprise/pytorch_fixres_npu $files

COPY common /reprise/common
COPY prepare_images /reprise/prepare_images
COPY pytorch_fixres_npu /reprise/pytorch_fixres_npu
RUN chmod -R a+rX /reprise

# Any user id works: nothing needs an entry in /etc/passwd, or a home of its own.
ENV PYTHON=/opt/venv/bin/python USER=reprise HOME=/tmp \
    REPRISE_CACHE=/work/.cache/reprise HF_HOME=/work/.cache/huggingface
# Also for a program that imports these libraries without Reprise.
ENV ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1
# nvJPEG reaches a GPU's hardware decoder through libnvcuvid, which a container gets only with video.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["bash", "/reprise/pytorch_fixres_npu/run.sh"]
CMD []
