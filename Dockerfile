FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN python -m venv /opt/tercel && /opt/tercel/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/tercel /opt/tercel
RUN useradd --create-home tercel && install --directory --owner tercel /models
USER tercel
ENV PATH=/opt/tercel/bin:$PATH HF_HOME=/models
VOLUME /models
EXPOSE 30000
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:30000/health')"]
# Inside a container, loopback cannot be reached: `docker run -p` decides who can connect.
ENTRYPOINT ["tercel", "serve", "--host", "0.0.0.0"]
