"""The C target: a policy as two files of C99, and a C# class over them. Start with files.py."""
