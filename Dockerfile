# For several platforms: docker buildx build --platform linux/amd64,linux/arm64 .
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs ./
COPY proto proto
COPY src src
COPY tests tests
COPY benches benches
# With an explicit target the flags stay off build scripts and procedural macros, which cannot be static.
RUN target=$(rustc --print host-tuple) \
 && RUSTFLAGS='-C target-feature=+crt-static -C relocation-model=static' cargo build --locked --release --target "$target" \
 && cp "target/$target/release/corepin" /corepin

FROM scratch
COPY --from=build /corepin /usr/bin/corepin
ENV PATH=/usr/bin TERM=xterm
ENTRYPOINT ["/usr/bin/corepin"]
CMD ["run"]
