"""The name under which transformers knows Rapt."""

NAME = "rapt"
