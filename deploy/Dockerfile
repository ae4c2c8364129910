# From the repository's root: docker build -f deploy/Dockerfile -t rreplay:0.1.0 .
FROM python:3.11 AS build
COPY pyproject.toml README.md /src/
COPY rreplay /src/rreplay
RUN python -m venv /opt/rreplay && /opt/rreplay/bin/pip install --no-cache-dir /src

FROM python:3.11-slim
COPY --from=build /opt/rreplay /opt/rreplay
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin rreplay \
    && install -d -o rreplay -g rreplay -m 700 /var/lib/rreplay
ENV PATH=/opt/rreplay/bin:$PATH
USER 10001:10001
VOLUME /var/lib/rreplay
EXPOSE 7400 9400
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9400/healthz', timeout=5)"]
ENTRYPOINT ["rreplay"]
CMD ["run"]
