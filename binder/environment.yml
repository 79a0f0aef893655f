name: ezpz_nb
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - mpich
  - pytorch-cpu
  - scikit-learn # the quickstart's data
  # The project's requirements. Any that is missing here comes through pip, in postBuild.
  - anywidget
  - cloudpickle>=2.1
  - ipyparallel>=9.0.2
  - ipython>=8.10
  - ipywidgets>=8
  - python-xxhash
  - wrapt
  - jupyterlab>=4
  - mpi4py>=3.1
  - numpy
  - pandas
  - plotly>=5
  - psutil
  - pyinstrument>=4.6
  - safetensors>=0.4
  - tqdm
