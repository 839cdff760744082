from opstore.cli.main import run_opstore

run_opstore()
