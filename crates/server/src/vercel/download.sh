# Prints what is at a URL. That comes on standard input, since it may be signed.
set -eu
IFS= read -r url
if command -v curl >/dev/null; then
    exec curl --silent --show-error --fail --location --globoff --url "$url"
elif command -v wget >/dev/null; then
    exec wget -q -O - "$url"
fi
echo "the image has neither curl nor wget" >&2
exit 1
