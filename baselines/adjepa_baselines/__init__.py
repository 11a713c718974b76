"""Reference models. They use only the public interface of `adjepa_bench`."""
