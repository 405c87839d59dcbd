# Unpacks packages of Debian 13 into a folder, with all that they depend on, and installs nothing.

# unpack_debian FOLDER ARCHITECTURE PACKAGE...
unpack_debian() {
    need apt-get "the guest and the emulated arm64 machine are made of Debian's packages"
    local folder="$1" architecture="$2" state="$CACHE/debian-$2"
    shift 2
    rm -rf "$folder" "$state/archives"
    mkdir -p "$folder" "$state"/{lists,archives}/partial
    touch "$state/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie main" \
        >"$state/sources.list"
    local apt=(apt-get -qq -o "Dir::Cache=$state" -o "Dir::State=$state" -o "Dir::State::status=$state/status")
    apt+=(-o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=/nonexistent)
    apt+=(-o "APT::Architecture=$architecture" -o "APT::Architectures::=$architecture" -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends base-files "$@"
    for package in "$state"/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink --directory "$folder"
    done
    rm -rf "$state/archives"
}
