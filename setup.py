import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
SOURCE = (ROOT / "tf_syncnorm/__init__.py").read_text(encoding="utf-8")

DEMO = ["matplotlib", "pillow", "scikit-learn"]
TEST = ["build", "hypothesis", "mpi4py", "psutil", "pytest>=9", "pytest-xdist>=3.8"]

setup(
    name="tf_syncnorm",
    version=re.findall(r'__version__ = "(.+)"', SOURCE)[0],
    description="Exact, fast synchronised batch normalisation for Keras on many devices",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author="The tf_syncnorm authors",
    license="Apache-2.0",
    license_files=["LICENSE"],
    keywords="tensorflow keras batch-normalization group-normalization distributed horovod tpu",
    classifiers=[
        "Development Status :: 4 - Beta",
        "Intended Audience :: Developers",
        "Intended Audience :: Science/Research",
        "Operating System :: OS Independent",
        "Programming Language :: Python :: 3",
        *(f"Programming Language :: Python :: 3.{minor}" for minor in (10, 11, 12)),
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
    packages=find_packages(include=["tf_syncnorm*"]),
    package_data={
        "tf_syncnorm": ["py.typed", "_commands/horovod_patches/*.*", "core/native/src/*"]
    },
    python_requires=">=3.10",
    # TensorFlow ships under several names. To require one would overwrite the user's build.
    install_requires=[],
    extras_require={
        "tensorflow": ["tensorflow>=2.15"],
        "demo": DEMO,
        "test": DEMO + TEST,
    },
)
