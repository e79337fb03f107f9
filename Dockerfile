# For several platforms: docker buildx build --platform linux/amd64,linux/arm64 .
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs ./
COPY .cargo .cargo
COPY proto proto
COPY src src
COPY tests tests
COPY benches benches
RUN cargo build-static && cp "target/$(rustc --print host-tuple)/release/corepin" /corepin

FROM scratch
COPY --from=build /corepin /usr/bin/corepin
ENV PATH=/usr/bin TERM=xterm
ENTRYPOINT ["/usr/bin/corepin"]
CMD ["run"]
