# From the repository's root: make image APP=paddle_resnet. See docs/install.md.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM $BASE
USER root

# cpu, cuda (with DALI and TensorRT), or cu126 (with DALI)
ARG VARIANT=cpu
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
COPY common/setup.sh common/python.sh common/uv.sh common/pip.sh common/image.sh /reprise/common/
COPY paddle_resnet/requirements*.txt paddle_resnet/constraints*.txt /reprise/paddle_resnet/
RUN files='' && case $VARIANT in \
    cpu) ;; \
    cuda) files='requirements-gpu.txt requirements-tensorrt.txt' ;; \
    cu126) files=requirements-cu126.txt ;; \
    *) echo "error: paddle_resnet has no VARIANT $VARIANT" >&2 && exit 2 ;; \
    esac && bash /reprise/common/image.sh /reprise/paddle_resnet $files

COPY common /reprise/common
COPY prepare_images /reprise/prepare_images
COPY paddle_resnet /reprise/paddle_resnet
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
ENTRYPOINT ["bash", "/reprise/paddle_resnet/run.sh"]
CMD []
