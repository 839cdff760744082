"""What `import opstore` offers."""
