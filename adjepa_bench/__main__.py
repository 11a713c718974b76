from adjepa_bench.cli import main

main()
