# From the repository's root: make image APP=mindspore_slb. See docs/install.md.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM $BASE
USER root

# cpu, cuda or ascend: one wheel serves all three, so BASE brings CUDA 11 or CANN
ARG VARIANT=cpu
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
COPY common/setup.sh common/python.sh common/uv.sh common/pip.sh common/image.sh /reprise/common/
COPY mindspore_slb/requirements*.txt mindspore_slb/constraints*.txt /reprise/mindspore_slb/
RUN files='' && case $VARIANT in \
    cpu | cuda) ;; \
    ascend) files=requirements-npu.txt ;; \
    *) echo "error: mindspore_slb has no VARIANT $VARIANT" >&2 && exit 2 ;; \
    esac && bash /reprise/common/image.sh /reprise/mindspore_slb $files

COPY common /reprise/common
COPY prepare_images /reprise/prepare_images
COPY mindspore_slb /reprise/mindspore_slb
RUN chmod -R a+rX /reprise

# Any user id works: nothing needs an entry in /etc/passwd, or a home of its own.
ENV PYTHON=/opt/venv/bin/python USER=reprise HOME=/tmp \
    REPRISE_CACHE=/work/.cache/reprise HF_HOME=/work/.cache/huggingface
# Also for a program that imports these libraries without Reprise.
ENV ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["bash", "/reprise/mindspore_slb/run.sh"]
CMD []
