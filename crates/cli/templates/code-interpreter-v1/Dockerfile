# Kernels for Python, JavaScript, TypeScript, R, Java and Bash, and the usual libraries for data work.
# The sandbank program carries this file: sandbank image build --builtin code-interpreter-v1
ARG BASE=python:3.13-slim
FROM ${BASE}

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates curl default-jdk-headless git jq procps r-cran-irkernel unzip \
 && rm -rf /var/lib/apt/lists/*

RUN pip install --no-cache-dir --root-user-action=ignore \
    'ipykernel<8' bash_kernel 'deno<3' jjava \
    aiohttp beautifulsoup4 bokeh matplotlib nltk numpy opencv-python-headless openpyxl pandas \
    pillow plotly pyarrow pytest python-docx requests scikit-image scikit-learn scipy seaborn \
    sympy xarray xlrd

ENV DENO_NO_UPDATE_CHECK=1

COPY <<EOF /usr/local/share/jupyter/kernels/deno/kernel.json
{"language": "typescript", "argv": ["deno", "jupyter", "--kernel", "--conn", "{connection_file}"]}
EOF
COPY <<EOF /usr/local/share/jupyter/kernels/bash/kernel.json
{"language": "bash", "argv": ["python3", "-m", "bash_kernel", "-f", "{connection_file}"]}
EOF
