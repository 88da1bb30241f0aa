# From the repository's root: make image APP=tensorflow_epl_resnet. See docs/install.md.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM $BASE
USER root

# cpu or cuda
ARG VARIANT=cpu
ARG PIP_NO_INDEX
ARG PIP_FIND_LINKS
COPY common/setup.sh common/python.sh common/uv.sh common/pip.sh common/image.sh /reprise/common/
COPY tensorflow_epl_resnet/requirements*.txt tensorflow_epl_resnet/constraints*.txt /reprise/tensorflow_epl_resnet/
RUN files='' && case $VARIANT in \
    cpu) ;; \
    cuda) files=requirements-gpu.txt ;; \
    *) echo "error: tensorflow_epl_resnet has no VARIANT $VARIANT" >&2 && exit 2 ;; \
    esac && bash /reprise/common/image.sh /reprise/tensorflow_epl_resnet $files

COPY common /reprise/common
COPY prepare_images /reprise/prepare_images
COPY tensorflow_epl_resnet /reprise/tensorflow_epl_resnet
RUN chmod -R a+rX /reprise

# Any user id works: nothing needs an entry in /etc/passwd, or a home of its own.
ENV PYTHON=/opt/venv/bin/python USER=reprise HOME=/tmp \
    REPRISE_CACHE=/work/.cache/reprise HF_HOME=/work/.cache/huggingface
# Also for a program that imports these libraries without Reprise.
ENV ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["bash", "/reprise/tensorflow_epl_resnet/run.sh"]
CMD []
