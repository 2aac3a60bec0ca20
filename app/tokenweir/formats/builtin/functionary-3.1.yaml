calls:
  open: "<function={name}>"
  close: "</function>"
